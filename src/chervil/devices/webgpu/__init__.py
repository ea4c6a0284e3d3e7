"""WebGPU, through wgpu, which reaches Vulkan, Metal and DirectX 12."""
