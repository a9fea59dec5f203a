kv_library = static_library(
  'kv',
  files(
    '../account.c',
    'binding.c',
    'cache.c',
    'disk_lookup.c',
    'disk_tier.c',
    'index_tables.c',
    'match.c',
    'page.c',
    'page_copier.c',
    'page_transfer.c',
    'prefix.c',
    'prefix_key.c',
    'reservation.c',
    'tier.c',
  ),
  dependencies: [devices, disk, sha256],
)
kv = declare_dependency(link_with: kv_library, dependencies: [devices, disk, sha256])
