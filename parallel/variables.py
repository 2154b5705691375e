"""The one place where the pack touches its process's environment variables.

It reads its own SPLITREEL_* settings, COMFYUI_*, torchrun's seat and which GPUs are visible. Workers inherit the rest.
It writes only in a worker, for NCCL and torchrun, which take their settings in no other way.
"""

import os

variables = os.environ
