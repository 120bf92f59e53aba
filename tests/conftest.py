pytest_plugins = ["support.bundles", "support.skips", "support.redis_servers"]
