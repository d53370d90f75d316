"""An ingress's decisions: dispatch, recovery, crash isolation and the roles of workers."""
