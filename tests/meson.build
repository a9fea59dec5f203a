check = dependency('check', required: get_option('tests'), disabler: true)

# scripts/windows runs these under Wine.
if is_windows
  subdir('op')
  subdir('prefix')
  subdir('windows')
  subdir_done()
endif

subdir('standin')

# A test of the op runs as `with-daemon DEVICE TEST` for each of these, and is skipped where the GPU is absent.
# The suite "unsanitized" has tests that CI leaves out under ASan, because others there run the same code.
with_daemon = find_program('with-daemon')
daemon_environment = {'ATTND': attnd.full_path(), 'ATTNCTL': attnctl.full_path()}
daemon_depends = [attnd, attnctl]
test_devices = ['cpu', 'hip', 'cuda', 'cuda-portable']
op_only_devices = []
foreach target : standin_targets
  if target in standin_device_targets
    test_devices += 'standin-' + target
  else
    # gfx1036 is integrated, so the op is also tested on host tensors in place.
    op_only_devices += 'standin-' + (target == 'gfx1030' ? 'gfx1036' : target)
  endif
  daemon_environment += {'ATTND_STANDIN': standin_library.full_path()}
  daemon_depends += standin_depends
endforeach

needs_modules = files('needs-modules')

test('includes', find_program('test_includes.py'), suite: 'release')

subdir('support')
subdir('attnctl')
subdir('daemon')
subdir('device')
subdir('fuzz')
subdir('hopper')
subdir('cpu')
subdir('op')
subdir('packaging')
subdir('prefix')
subdir('python')
subdir('reference')
subdir('release')
subdir('service')
subdir('disk')

print_launches = executable('print_launches', 'print_launches.c', dependencies: gpu_kernels)
foreach target : gpu_targets
  if target.startswith('gfx')
    test(
      'isa-' + target,
      find_program('test_isa.py'),
      args: [meson.project_build_root(), target],
      depends: print_launches,
      suite: 'isa',
      timeout: 300,
    )
  endif
endforeach

# The driver assembles the portable NVIDIA kernels only on a card. The 16-bit types differ in the same few
# instructions at every dim, so fp16 is assembled at one.
portable_ptx = []
foreach build : gpu_builds
  if build['target'] == 'sm_80' and (not build['name'].contains('fp16') or build['name'].contains('_64'))
    portable_ptx += build['code']
  endif
endforeach
if portable_ptx.length() > 0
  test('sm_80-assemble', find_program('hopper/assemble.sh'), args: portable_ptx, timeout: 600, priority: 1)
endif
