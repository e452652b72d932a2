"""Choose a runner, check it, size the cache and start the ranks."""
