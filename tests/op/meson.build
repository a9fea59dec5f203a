# The op on every device, against float64: by the C reference, by PyTorch, and by a real model.
test_op = executable(
  'test_op',
  files(
    'cache.c',
    'degenerate.c',
    'describe.c',
    'dropout.c',
    'edges.c',
    'large.c',
    'merge.c',
    'numbers.c',
    'pattern.c',
    'property.c',
    'quantized.c',
    'region_@0@.c'.format(os_name),
    'rig.c',
    'scene.c',
    'suite.c',
    'tables.c',
    'view.c',
  ),
  dependencies: [check, libattnd, reference],
)
if is_windows
  subdir_done()
endif

test('features', executable('test_features', 'test_features.c', dependencies: [check, cpu_kernels, gpu_kernels]), suite: 'op')

op_tests = {
  'op': [test_op],
  'conformance': [needs_modules, 'torch,safetensors,numpy', files('../conformance.py'), attnctl],
  'real-input': [
    needs_modules,
    'torch,safetensors,numpy,transformers',
    files('../real_input.py'),
    attnctl,
    meson.current_build_dir() / 'capture.safetensors',
  ],
}
foreach device : test_devices
  # The stand-in takes minutes over the group "counts", so there it is run by hand, with CK_RUN_CASE=counts.
  # The conformance cases have one such op.
  left_out = device.startswith('standin') ? {'CK_EXCLUDE_TAGS': 'slow'} : {}
  foreach name, command : op_tests
    test(
      name + '-' + device,
      with_daemon,
      args: [device, command],
      env: daemon_environment + left_out + {'OMP_NUM_THREADS': '1'},
      depends: daemon_depends,
      suite: ['op', device] + (name == 'op' ? [] : ['unsanitized']),
      timeout: 900,
      priority: device.startswith('standin') ? 1 : 0,
    )
  endforeach
endforeach

# The stand-in's other tile layers get random cases of their own, and the fixed ones.
seed = 10000
foreach device : op_only_devices
  test(
    'op-' + device,
    with_daemon,
    args: [device, test_op],
    env: daemon_environment + {'ATTND_TEST_SEED': seed.to_string(), 'ATTND_TEST_CASES': '100', 'CK_EXCLUDE_TAGS': 'slow'},
    depends: daemon_depends,
    suite: ['op', device, 'unsanitized'],
    timeout: 900,
  )
  seed += 1000
endforeach

# The daemon above uses the CPU's best instruction set. Here each gets random cases of its own, and the fixed ones.
seed = 1000
foreach isa : ['portable', 'avx2', 'avx512', 'avx512bf16', 'amx']
  test(
    'op-cpu-' + isa,
    with_daemon,
    args: ['cpu', test_op],
    env: daemon_environment + {
      'ATTND_CPU_ISA': isa,
      'ATTND_TEST_SEED': seed.to_string(),
      'ATTND_TEST_CASES': '100',
      'CK_EXCLUDE_TAGS': 'slow',
    },
    depends: daemon_depends,
    suite: ['op', 'cpu', 'unsanitized'],
    timeout: 900,
  )
  seed += 1000
endforeach
