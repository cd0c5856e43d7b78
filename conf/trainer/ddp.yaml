defaults:
  - default
  - _self_

devices: auto  # one rank for every GPU; a number also works on the CPU
