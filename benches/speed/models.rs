//! Calls as models make them, each with its model's shape, dtype and options.

/// Attention is a prefill of several sequences, and a loss has the tokens of a training step.
pub const CALLS: &[(&str, &str)] = &[
    ("Llama 3 8B", "softmax:bf16:4x32x1024x1024/causal/padding"),
    ("Llama 3 8B", "backward:bf16:4x32x1024x1024/causal/padding"),
    (
        "Llama 3 8B, eager",
        "softmax:f32:2x32x1024x1024/causal/to-bf16",
    ),
    ("Qwen2 7B", "softmax:bf16:2x28x2048x2048/mask"),
    ("Qwen2 7B", "backward:bf16:4x28x1024x1024/mask"),
    ("Qwen2 7B, decoding", "softmax:bf16:256x28x1x8192/padding"),
    ("Phi-2", "softmax:f16:4x32x1024x1024/f32-mask"),
    ("Mistral 7B", "softmax:bf16:1x32x4096x4096/window"),
    ("Gemma 2 9B", "softmax:bf16:2x16x2048x2048/causal/cap"),
    ("Gemma 2 9B", "backward:bf16:2x16x2048x2048/causal/cap"),
    ("gpt-oss 20B", "softmax:bf16:2x64x1024x1024/causal/sinks"),
    ("BLOOM 7B", "softmax:bf16:4x32x1024x1024/causal/slopes"),
    (
        "BLOOM 7B",
        "backward:bf16:4x32x1024x1024/causal/slopes/padding",
    ),
    ("T5 XL", "softmax:bf16:4x32x1024x1024/bias/padding"),
    ("T5 XL", "backward:bf16:16x32x512x512/bias/padding"),
    ("BERT base", "backward:f16:32x12x512x512/padding-mask"),
    ("ViT-L", "softmax:f16:256x16x197x197"),
    ("Whisper large", "softmax:f16:4x20x1500x1500"),
    ("Qwen2 7B, scoring", "softmax:bf16:1024x152064/log/to-f32"),
    ("Mixtral's router", "softmax:bf16:16777216x8"),
    ("Qwen3 235B's router", "softmax:bf16:524288x128/to-f32"),
    ("Qwen3 235B's router", "backward:bf16:524288x128/to-f32"),
    ("Gemma 2", "loss:bf16:2048x256000/cap"),
    ("Gemma 2", "loss-grad:bf16:2048x256000/cap"),
    ("Marian", "loss-grad:bf16:8192x58101/smoothing"),
    ("OLMo 2", "loss-grad:bf16:4096x100352/z-loss"),
    (
        "Llama 2, distilled",
        "loss-grad:bf16:4096x32000/probabilities",
    ),
    (
        "Llama 2, distilled",
        "loss:bf16:4096x32000/f32-probabilities",
    ),
    (
        "ViT on ImageNet-21k",
        "loss-grad:f16:8192x21843/smoothing/weights",
    ),
    (
        "DeepLab on Cityscapes",
        "loss-grad:f16:8x19x512x1024@1/u8-ids",
    ),
    (
        "SegFormer on ADE20K",
        "loss-grad:f32:4x150x512x512@1/weights",
    ),
    ("ResNet-50", "moments:f16:1024x2048x7x7@0,2,3"),
    ("ResNet-50", "moments:f16:512x1024x14x14@0,2,3"),
    ("Llama 3 8B", "residual-rms:bf16:32768x4096"),
    ("Llama 3 8B", "rms-backward:bf16:32768x4096"),
    ("GPT-2", "layer:f16:131072x768"),
    ("Stable Diffusion", "group:f16:64x320x64x64@1"),
    ("ResNet-50", "batch:f32:64x256x56x56@1"),
];
