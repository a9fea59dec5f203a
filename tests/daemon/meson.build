# These start daemons of their own.
foreach name : ['disconnect', 'library', 'protocol', 'sharing', 'waiting']
  test(
    name,
    executable('test_' + name, 'test_@0@.c'.format(name), dependencies: support),
    env: daemon_environment,
    depends: daemon_depends,
    suite: 'daemon',
    timeout: 600,
  )
endforeach

shared_prefix = executable('shared_prefix', files('../../examples/shared_prefix.c'), dependencies: [libattnd, libm])
on_every_device = {
  'batch': [executable('test_batch', 'test_batch.c', dependencies: support)],
  'cache': ['--user-device-bytes=16M', '--', executable('test_cache', 'test_cache.c', dependencies: support)],
  'shared-prefix': [shared_prefix],
}
foreach device : test_devices
  foreach name, command : on_every_device
    test(
      name + '-' + device,
      with_daemon,
      args: [device] + command,
      env: daemon_environment,
      depends: daemon_depends,
      suite: ['daemon', device],
      timeout: 600,
    )
  endforeach
endforeach

# Not in the suite "daemon", which is for ThreadSanitizer too: it simulates a device, on one thread.
test('scheduler', executable('test_scheduler', 'test_scheduler.c', dependencies: [support, engine]), timeout: 600)

large_pool = executable('test_large_pool', 'test_large_pool.c', dependencies: support)
foreach device : ['cpu', 'hip', 'cuda']
  test(
    'large-pool-' + device,
    with_daemon,
    args: [device, large_pool],
    env: daemon_environment,
    depends: daemon_depends,
    suite: device,
    timeout: 600,
  )
endforeach

if standin_targets.length() > 0
  test(
    'devices',
    executable('test_devices', 'test_devices.c', dependencies: support),
    env: daemon_environment + {'STANDIN_ARCH': standin_targets[0] + ',' + standin_targets[0]},
    depends: daemon_depends,
    suite: 'daemon',
    timeout: 600,
  )
endif

if get_option('b_sanitize') == 'none'
  test(
    'readme-example',
    with_daemon,
    args: [
      'cpu',
      files('readme-example'),
      meson.project_source_root(),
      import('fs').parent(client_library.full_path()),
      msgpack.name() == 'msgpack' ? '-lmsgpackc' : '-lmsgpack-c',
      cc.cmd_array(),
    ],
    env: daemon_environment,
    depends: [daemon_depends, client_library, client_archive],
    suite: 'daemon',
  )
endif

test(
  'protocol-example',
  with_daemon,
  args: ['cpu', needs_modules, 'msgpack', files('protocol_example.py', '../../docs/protocol.md')],
  env: daemon_environment,
  depends: daemon_depends,
  suite: 'daemon',
)
