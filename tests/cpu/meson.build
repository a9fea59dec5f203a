test_cpu_sources = files('test_cpu.c', 'trial.c')
test_cpu = executable('test_cpu', test_cpu_sources, dependencies: [devices, reference, check])
foreach isa : ['portable', 'avx2', 'avx512', 'avx512bf16', 'amx']
  test('cpu-' + isa, test_cpu, args: isa, timeout: 300)
endforeach

if host_machine.cpu_family() == 'x86_64'
  subdir('model')
  test_model = executable('test_cpu_model', test_cpu_sources, dependencies: [cpu_model, devices, reference, check])
  # The case "long" is about slicing, which the instruction sets share, and takes minutes on the model.
  foreach isa : model_builds.keys()
    test('cpu-model-' + isa, test_model, args: isa, env: {'CK_RUN_CASE': 'device'}, suite: 'unsanitized', timeout: 300)
  endforeach
endif
