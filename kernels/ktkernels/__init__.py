"""CPU kernels and the thread pool that runs them. Internal to ktpack."""
