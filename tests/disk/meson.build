test('store', executable('test_store', 'test_store.c', dependencies: [support, disk]), timeout: 120)

disk_support = static_library('disk_support', 'place.c', 'prompt.c', dependencies: service_support)
foreach name, its_devices : {'tier': ['cpu'] + on_standin, 'chaos': ['cpu'] + on_standin, 'root': ['cpu']}
  program = executable(
    'test_' + name,
    'test_@0@.c'.format(name),
    link_with: disk_support,
    dependencies: [service_support, disk],
  )
  foreach device : its_devices
    test(
      'disk-@0@-@1@'.format(name, device),
      program,
      env: daemon_environment + {'ATTND_TEST_DEVICE': device, 'ATTND_SAMPLE': meson.current_source_dir() / 'sample'},
      depends: daemon_depends,
      suite: ['daemon', device],
      timeout: 600,
    )
  endforeach
endforeach

test(
  'disk-faults',
  executable(
    'test_faults',
    'test_faults.c',
    link_whole: client_objects,
    link_with: disk_support,
    dependencies: [service_support, faults],
  ),
  env: daemon_environment + {'ATTND': faulty_attnd.full_path()},
  depends: faulty_attnd,
  suite: 'daemon',
  timeout: 600,
)
