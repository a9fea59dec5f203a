# The native files of the Python package, side by side. In a build they are what $ATTND_NATIVE_DIR names. A wheel
# has them all as libraries: inside the package, meson-python would tie the wheel to one version of Python.
is_wheel = get_option('wheel')
objcopy = find_program('objcopy')

# This attnctl needs no search path for libattnd.
standalone_attnctl = executable(
  'attnctl-standalone',
  objects: attnctl.extract_all_objects(recursive: false),
  link_with: client_objects,
  dependencies: [client_dependencies, tensor_files, cc.find_library('dl', required: false)],
  build_by_default: false,
)

python_native = []
foreach name, target : {
  'attnd': attnd,
  'attnctl': standalone_attnctl,
  'libattnd.so.0': client_library,
  'libattnd-direct.so.0': direct_library,
}
  python_native += custom_target(
    'python-' + name,
    input: target,
    output: name,
    command: [objcopy, '--strip-debug', '@INPUT@', '@OUTPUT@'],
    build_by_default: is_wheel,
    install: is_wheel,
    install_dir: get_option('libdir'),
    install_tag: 'wheel',
  )
endforeach
python_native_dir = meson.current_build_dir()

if is_wheel
  install_subdir(
    'attnd',
    install_dir: import('python').find_installation(pure: true).get_install_dir() / 'attnd',
    strip_directory: true,
    exclude_directories: [
      '__pycache__',
      '_benchmark/__pycache__',
      '_report/__pycache__',
      '_startup/__pycache__',
      '_vllm/__pycache__',
      '_stand_ins/flash_attn/__pycache__',
      '_stand_ins/flash_attn/layers/__pycache__',
      '_stand_ins/flash_attn/ops/__pycache__',
      '_stand_ins/flash_attn/ops/triton/__pycache__',
      '_stand_ins/for-sageattention/sageattention/__pycache__',
      '_stand_ins/for-xformers/xformers/__pycache__',
      '_stand_ins/for-xformers/xformers/ops/__pycache__',
      '_stand_ins/for-xformers/xformers/ops/fmha/__pycache__',
    ],
    install_tag: 'wheel',
  )
endif
