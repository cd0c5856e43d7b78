defaults:
  - default
  - _self_

devices: auto  # One rank for each GPU. A number also works on the CPU.
