"""The CPU back ends: our own C kernels, or oneDNN and FBGEMM."""
