# What run.sh needs from the Windows build, besides the op tests.

# Two kinds of ZLUDA, each of which the tests install as nvcuda.dll.
foreach name, wraps : {'zluda-wrapping': 1, 'zluda-plain': 0}
  shared_module(name, 'zluda.c', c_args: '-DWRAPS_STREAMS=@0@'.format(wraps), name_prefix: '')
endforeach

executable('test_pipe', 'test_pipe.c', dependencies: [check, libattnd, os])
