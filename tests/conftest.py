pytest_plugins = ["support.redis_servers"]
