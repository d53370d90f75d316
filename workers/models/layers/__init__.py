"""The layers that families are composed of. `base.py` has the interfaces of a new one."""
