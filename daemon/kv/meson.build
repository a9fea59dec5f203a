kv = declare_dependency(
  link_with: static_library(
    'kv',
    files('../account.c', 'binding.c', 'cache.c', 'index_tables.c', 'page.c'),
    dependencies: devices,
  ),
  dependencies: devices,
)
