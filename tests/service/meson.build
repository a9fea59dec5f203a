service_support = declare_dependency(
  link_with: static_library('service_support', 'chaos.c', 'scenario.c', 'supervisor.c', 'witnesses.c', dependencies: support),
  dependencies: support,
)

# The daemon again, and tests with a copy of the library, in which faults.c comes between them and libc.
faults = declare_dependency(
  sources: files('faults.c'),
  link_args: '-Wl,--wrap=' + ',--wrap='.join(
    ['calloc', 'close', 'malloc', 'mmap64', 'pthread_create', 'realloc'],
  ),
)
faulty_attnd = executable('attnd-faulty', objects: attnd.extract_all_objects(recursive: false), dependencies: [attnd_dependencies, faults])

# For each: whether it needs faults, and whether it runs on the CPU and on the stand-in.
service_tests = {
  'service': [false, true, false],
  'trust': [false, true, true],
  'chaos': [false, true, true],
  'crash': [false, false, true],
  'faults': [true, true, true],
  'users': [true, true, true],
}
on_standin = standin_targets.length() > 0 ? ['standin-' + standin_targets[0]] : []
foreach name, traits : service_tests
  program = executable(
    'test_' + name,
    'test_@0@.c'.format(name),
    link_whole: traits[0] ? client_objects : [],
    dependencies: [service_support] + (traits[0] ? [faults] : []),
  )
  variables = daemon_environment + (traits[0] ? {'ATTND': faulty_attnd.full_path()} : {})
  foreach device : (traits[1] ? ['cpu'] : []) + (traits[2] ? on_standin : [])
    test(
      name + '-' + device,
      program,
      env: variables + {'ATTND_TEST_DEVICE': device},
      depends: daemon_depends + faulty_attnd,
      suite: ['daemon', device],
      timeout: 600,
    )
  endforeach
endforeach

test(
  'units',
  find_program('units.sh'),
  args: [meson.project_build_root() / 'systemd', meson.project_source_root() / 'systemd/attnd.conf'],
  env: daemon_environment,
  depends: daemon_depends,
  timeout: 120,
)
foreach device : on_standin
  test(
    'numa',
    find_program('numa.sh'),
    env: daemon_environment + {'ATTND_TEST_DEVICE': device},
    depends: daemon_depends,
    suite: device,
    timeout: 120,
  )
endforeach
