# The GPU device and direct mode, on the stand-in and on the machine's own GPU if it has one.
rig = declare_dependency(
  link_with: static_library(
    'rig',
    files('exporter.c', 'rig.c'),
    dependencies: [check, devices, reference],
  ),
  dependencies: [check, devices, reference],
)

foreach runtime : ['hip', 'cuda']
  test('abi-' + runtime, find_program('check-abi'), args: runtime, suite: 'device', timeout: 120)
endforeach

test('cuda-table', executable('test_cuda', 'test_cuda.c', dependencies: [card, support]), suite: 'device')

foreach name : ['gpu', 'attention', 'direct']
  program = executable('test_' + name, 'test_@0@.c'.format(name), dependencies: [rig, libattnd_direct])
  test(name + '-card', program, suite: 'device', timeout: 300)
  foreach target : name == 'attention' ? standin_targets : standin_device_targets
    test(
      name + '-' + target,
      program,
      args: standin_alias,
      env: {'STANDIN_ARCH': target + ',' + target, 'STANDIN_MEMORY_MIB': '512'},
      depends: standin_depends,
      suite: 'device',
      timeout: 300,
    )
  endforeach
endforeach

if standin_targets.length() > 0
  test(
    'driver',
    executable('test_driver', 'test_driver.c', link_with: standin_library, dependencies: rig),
    args: standin_targets[0],
    depends: standin_depends,
    suite: 'device',
    timeout: 300,
  )
  test(
    'direct-example',
    executable(
      'direct_example',
      files('../../examples/direct.c'),
      include_directories: 'include',
      link_with: standin_library,
      dependencies: libattnd_direct,
    ),
    env: {'STANDIN_ARCH': standin_targets[0]},
    depends: standin_depends,
    suite: 'device',
  )
endif

# Every target is reached in full, and the rest is tried on the first. Python cannot load a sanitized library.
foreach target : get_option('b_sanitize') == 'none' ? standin_targets : []
  modules = []
  foreach build : gpu_builds
    if build['target'] == target and build['name'] not in ['probe', 'trap']
      modules += build['name']
      if build['name'] == 'small'
        small_code = build['code']
      endif
    endif
  endforeach
  test(
    'self-test-' + target,
    find_program('test_self_test.py'),
    args: target == standin_targets[0] ? [] : ['Reach.test_full'],
    env: daemon_environment + {
      'ATTND_DIRECT_LIBRARY': direct_library.full_path(),
      'STANDIN_ARCH': target,
      'MODULES': ' '.join(modules),
      'SMALL_CODE': small_code.full_path(),
    },
    depends: [attnd, direct_library] + standin_depends,
    suite: 'device',
    timeout: 300,
  )
endforeach

trap_depends = []
foreach build : gpu_builds
  if build['name'] == 'trap'
    trap_depends += custom_target(
      input: build['packed'],
      output: 'trap.@0@.gz'.format(build['target']),
      command: ['cp', '@INPUT@', '@OUTPUT@'],
    )
  endif
endforeach

trapping_attnd = executable(
  'trapping-attnd',
  'trap.c',
  objects: attnd.extract_all_objects(recursive: false),
  link_args: '-Wl,--wrap=gpu_module_find',
  dependencies: attnd_dependencies,
)
test_card = executable('test_card', 'exporter.c', 'test_card.c', dependencies: [card, support])
card_runs = {'hip': ['hip'], 'cuda': ['cuda']}
card_environment = {'ATTND': trapping_attnd.full_path(), 'ATTND_TRAP': meson.current_build_dir()}
if standin_targets.length() > 0
  card_runs += {'standin': ['hip', standin_library]}
  card_environment += {'STANDIN_ARCH': standin_targets[0]}
endif
foreach name, arguments : card_runs
  test(
    'daemon-' + name,
    test_card,
    args: arguments,
    env: card_environment,
    depends: [trapping_attnd] + trap_depends + standin_depends,
    suite: 'device',
    timeout: 300,
  )
endforeach

# Its made-up machines have one of these as their card.
if standin_targets.length() > 0 and standin_targets[0] in ['gfx90a', 'gfx1100']
  attnd_on_machine = executable(
    'attnd-on-machine',
    'machine.c',
    objects: attnd.extract_all_objects(recursive: false),
    link_args: '-Wl,--wrap=os_amd_obstacle,--wrap=os_amd_gpus,--wrap=os_gpus_are_wddm,--wrap=library_open',
    dependencies: attnd_dependencies,
  )
  test(
    'machine',
    executable('test_machine', 'exporter.c', 'test_machine.c', dependencies: [card, support]),
    args: standin_targets[0],
    env: daemon_environment + {'ATTND': attnd_on_machine.full_path()},
    depends: [attnd_on_machine] + standin_depends,
    suite: 'device',
    timeout: 300,
  )
endif

foreach build : gpu_builds
  if build['name'] == 'small' and build['target'] == 'sm_80'
    test('one-barrier', find_program('one-barrier'), args: build['code'], suite: 'device')
  endif
endforeach
