#!/bin/sh
# Does the adapter's rank matter? Nine runs of about 8 minutes each on two cores.
# The same sigma is more noise at a higher rank, so each run probes for its own.
set -e
covey sweep concision-lora-es method.rank=2,8,32 method.sigma=auto seed=0,1,2 --out runs/ranks "$@"
covey report runs/ranks --out runs/ranks.html
