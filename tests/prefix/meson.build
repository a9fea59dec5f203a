# The prefix cache, with a toy model.
toy_dependencies = [check, libattnd, libm]
toy = declare_dependency(
  link_with: static_library('toy', files('../support/expect.c', 'toy.c'), dependencies: toy_dependencies),
  dependencies: toy_dependencies,
)
prefix_sequences = executable('test_sequences', 'test_sequences.c', dependencies: toy)
if is_windows
  subdir_done()
endif

prefix_settings = {'env': daemon_environment, 'depends': daemon_depends, 'timeout': 600}
prefix_tiers = executable('test_tiers', 'test_tiers.c', dependencies: [toy, support])
test('prefix-tiers', prefix_tiers, suite: 'daemon', kwargs: prefix_settings)
test('prefix-users', prefix_tiers, args: 'users', suite: 'daemon', kwargs: prefix_settings)
test(
  'prefix-mapping',
  executable('test_mapping', 'test_mapping.c', dependencies: [toy, support]),
  suite: 'daemon',
  kwargs: prefix_settings,
)

# Nothing here depends on the chip, so one stand-in is enough.
prefix_devices = ['cpu', 'hip', 'cuda'] + (standin_targets.length() > 0 ? ['standin-' + standin_targets[0]] : [])
prefix_direct = executable('test_direct', 'test_direct.c', dependencies: [toy, card, libattnd_direct])
foreach device : prefix_devices
  commands = {
    'sequences': [prefix_sequences],
    'through-host': ['--cache-device-bytes=0', '--export=no', '--', prefix_sequences],
  }
  if device != 'cpu'
    commands += {'direct': [prefix_direct]}
  endif
  foreach name, command : commands
    test(
      'prefix-@0@-@1@'.format(name, device),
      with_daemon,
      args: [device] + command,
      suite: ['daemon', device],
      kwargs: prefix_settings,
    )
  endforeach
endforeach

if standin_targets.length() > 0
  test(
    'prefix-card',
    executable('test_card', 'test_card.c', dependencies: [toy, support]),
    suite: 'daemon',
    kwargs: prefix_settings + {'env': daemon_environment + {'STANDIN_ARCH': standin_targets[0]}},
  )
  engine_example = executable(
    'engine',
    files('../../examples/engine.c'),
    include_directories: '../device/include',
    link_with: standin_library,
    dependencies: [libattnd, libattnd_direct],
  )
  foreach way, export : {'mapped': 'auto', 'copied': 'no'}
    test(
      'prefix-example-' + way,
      with_daemon,
      args: [prefix_devices[-1], '--export=' + export, '--', files('run-example'), engine_example, way],
      suite: 'daemon',
      kwargs: prefix_settings,
    )
  endforeach
endif

benchmark(
  'prefixes',
  with_daemon,
  args: ['cpu', '--cache-device-bytes=4G', '--', executable('bench_prefixes', 'bench_prefixes.c', dependencies: libattnd)],
  kwargs: prefix_settings,
)
