"""The thread pool, its programs, and NUMA memory."""
