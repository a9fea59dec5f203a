# Python cannot load a sanitized library. Add --test-args=--large for the larger models.
if get_option('b_sanitize') == 'none'
  python_environment = daemon_environment + {
    'PYTHONPATH': meson.project_source_root() / 'client/python',
    'ATTND_NATIVE_DIR': python_native_dir,
  }
  if standin_targets.length() > 0
    python_environment += {'STANDIN_ARCH': standin_targets[0]}
  endif
  test(
    'python',
    needs_modules,
    args: ['pytest,numpy,torch,transformers', '-m', 'pytest', '-q', '-p', 'no:cacheprovider', meson.current_source_dir()],
    env: python_environment,
    depends: [python_native, daemon_depends],
    suite: 'python',
    timeout: 1800,
    priority: 2, # the longest test, which would otherwise end alone
  )
endif
