"""From a model's source, through the cache and the compiler, to something that runs."""
