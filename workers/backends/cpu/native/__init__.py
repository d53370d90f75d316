"""The CPU back end in C, compiled at start-up for the processor and the shape of the model.

| Processor                         | Linear layers | Attention in C            |
|-----------------------------------|---------------|---------------------------|
| AVX-512 with bfloat16, and no AMX | Tiled         | Any chunk                 |
| AMX, or another with bfloat16     | oneDNN        | Chunks of up to 16 tokens |
| AVX2, and no AVX-512              | Tiled         | The same                  |
| Any other                         | FBGEMM        | The same                  |

A forward pass is recorded only if these kernels cover all of it, as for a Llama with tiled layers.
"""
