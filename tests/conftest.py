pytest_plugins = [
    "support.buckets",
    "support.bundles",
    "support.commands",
    "support.skips",
    "support.redis_servers",
]
