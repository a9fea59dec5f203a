gpu_host_sources += files('hopper.c', 'launch.c')

# Scores must round alike in every pass, so only the source fuses a multiply with an add. An exactly rounded
# division is a call, across which no matrix product may be in flight.
hopper = {'families': ['hopper'], 'flags': ['-ffp-contract=off', '-mllvm=-nvptx-prec-divf32=1']}

gpu_modules += hopper + {'name': 'hopper_gather', 'source': 'hopper/gather.c'}
gpu_modules += hopper + {'name': 'hopper_bwd_stats', 'source': 'hopper/bwd_stats.c'}

# For each pass and dim, how many warpgroups compute, as in shapes.h.
foreach pass, dims : {
  'forward': {'64': 4, '128': 2, '256': 2},
  'dq': {'64': 2, '128': 2, '256': 2},
  'dkdv': {'64': 2, '128': 2},
  'dk': {'256': 2},
  'dv': {'256': 2},
}
  foreach dim, warpgroups : dims
    foreach type : ['fp16', 'bf16']
      gpu_modules += hopper + {
        'name': '_'.join('hopper', pass, type, dim),
        'source': pass == 'forward' ? 'hopper/forward.c' : 'hopper/backward.c',
        'defines': ['PASS=HOPPER_' + pass.to_upper(), 'ELEMENT=TYPE_' + type.to_upper(), 'DIM=' + dim],
        'threads': 128 * (warpgroups + 1),
      }
    endforeach
  endforeach
endforeach
