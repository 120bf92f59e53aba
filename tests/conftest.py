pytest_plugins = ["support.bundles", "support.redis_servers"]
