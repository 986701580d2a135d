"""The server: a front end for HTTP and text, and the engine in a process of its own."""
