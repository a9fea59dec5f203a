check = dependency('check', required: get_option('tests'), disabler: true)

# scripts/windows runs these under Wine.
if is_windows
  subdir('op')
  subdir('windows')
  subdir_done()
endif

subdir('standin')

# A test of the op runs as `with-daemon DEVICE TEST` for each of these, and is skipped where the GPU is absent.
with_daemon = find_program('with-daemon')
daemon_environment = {'ATTND': attnd.full_path(), 'ATTNCTL': attnctl.full_path()}
daemon_depends = [attnd, attnctl]
test_devices = ['cpu', 'hip', 'cuda', 'cuda-portable']
foreach target : standin_targets
  test_devices += 'standin-' + target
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
subdir('python')
subdir('reference')
subdir('release')
subdir('service')

# The ISA checks run the plain variants at dims 64 and 128. A daemon also needs a few modules to start.
isa_depends = [attnd, attnctl] + (standin_targets.length() > 0 ? [standin_library] : [])
foreach stem, module : standin_modules
  name = stem.split('.')[0]
  if name.split('_')[-1] in ['64', '128'] or name in ['small', 'bwd_stats', 'decode_bf16_64_general']
    isa_depends += module
  endif
endforeach

# Loops can be examined only where the stand-in runs.
foreach target : gpu_targets
  if target.startswith('gfx')
    test(
      'isa-' + target,
      find_program('test_isa.py'),
      args: [meson.project_build_root(), target] + (target in standin_targets ? [] : ['Scratch']),
      depends: isa_depends,
      suite: 'isa',
      timeout: 300,
    )
  endif
endforeach
