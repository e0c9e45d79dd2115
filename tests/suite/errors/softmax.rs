//! Wrong dtypes, shapes and options of a softmax.

use anyhow::Result;
use candle_core::DType::{BF16, F16, F32, F64, I64, U8, U32};
use candle_core::{D, Module};
use candle_fused::{Softmax, masked_softmax, softmax, softmax_all, softmax_last_dim};

use super::zeros;
use crate::harness::{Backend, INF, NAN, refused};

on_every_backend!(of_softmax, of_masks, of_attention);

fn of_softmax(b: &Backend) -> Result<()> {
    let (xs, op) = (zeros(b, &[2, 3], F32), Softmax::new);
    refused(
        softmax_last_dim(&zeros(b, &[3], U32)),
        &["softmax: the input", "f32 or f16 or bf16 or f64", "got u32"],
    );
    refused(
        softmax_all(&zeros(b, &[3], I64)),
        &["softmax: the input", "got i64"],
    );
    refused(
        softmax_last_dim(&zeros(b, &[], F32)),
        &["softmax: dim", "out of range for shape []"],
    );
    refused(
        softmax(&xs, 4095),
        &["softmax: ", "out of range for shape [2, 3]"],
    );
    refused(softmax(&xs, 2), &["softmax: dim 2", "[2, 3]"]);
    refused(
        softmax(&xs, D::Minus(3)),
        &["softmax: dim Minus(3)", "[2, 3]"],
    );
    refused(
        softmax(&xs, usize::MAX),
        &["softmax: ", "out of range for shape [2, 3]"],
    );
    refused(
        softmax(&xs, D::Minus(usize::MAX)),
        &["softmax: ", "out of range for shape [2, 3]"],
    );
    for bad in [0., -1., INF, NAN] {
        let got = format!("must be finite and positive, got {bad}");
        refused(op().scale(bad).forward(&xs), &["softmax: scale", &got]);
        refused(op().softcap(bad).forward(&xs), &["softmax: softcap", &got]);
    }
    refused(
        op().output_dtype(U8).forward(&xs),
        &["softmax: output_dtype", "f32 or f16 or bf16", "got u8"],
    );
    refused(
        op().output_dtype(F64).forward(&xs),
        &["softmax: output_dtype", "got f64"],
    );
    refused(
        op().output_dtype(BF16).forward(&zeros(b, &[3], F16)),
        &["softmax: output_dtype", "f16 or f32", "got bf16"],
    );
    Ok(())
}

fn of_masks(b: &Backend) -> Result<()> {
    let xs = zeros(b, &[2, 3], F16);
    let masked = |dims, dtype| masked_softmax(&xs, &zeros(b, dims, dtype));
    for dtype in [U8, U32, I64] {
        refused(
            masked(&[3], dtype),
            &["softmax: ", dtype.as_str(), "keep_where", "drop_where"],
        );
    }
    refused(
        masked(&[3], BF16),
        &["softmax: the mask", "f16 or f32", "got bf16"],
    );
    refused(
        masked(&[2], F16),
        &["softmax: the mask", "broadcast to [2, 3]", "got [2]"],
    );
    refused(
        masked(&[1, 2, 3], F32),
        &["softmax: the mask", "got [1, 2, 3]"],
    );
    let setters: [(fn(_, &_) -> Softmax, _); 2] = [
        (Softmax::keep_where, "softmax: keep_where"),
        (Softmax::drop_where, "softmax: drop_where"),
    ];
    for (set, name) in setters {
        refused(
            set(Softmax::new(), &zeros(b, &[3], F32)).forward(&xs),
            &[name, "u8", "got f32"],
        );
        refused(
            set(Softmax::new(), &zeros(b, &[3, 3], U8)).forward(&xs),
            &[name, "[2, 3]", "got [3, 3]"],
        );
    }
    Ok(())
}

fn of_attention(b: &Backend) -> Result<()> {
    let (xs, op) = (zeros(b, &[2, 4, 3, 5], F32), Softmax::new);
    let (per_head, lengths) = (zeros(b, &[4], F32), zeros(b, &[2, 1], U32));
    for (op, name) in [
        (op().causal(), "causal"),
        (op().window(1, 1), "window"),
        (op().key_lengths(&lengths), "key_lengths"),
        (op().alibi(&per_head), "alibi"),
        (op().sinks(&per_head), "sinks"),
    ] {
        refused(
            op.dim(2).forward(&xs),
            &[&format!("softmax: {name} needs the last dim"), "got dim 2"],
        );
    }
    refused(
        op().key_lengths(&zeros(b, &[2, 1], I64)).forward(&xs),
        &["softmax: key_lengths", "u32", "got i64"],
    );
    refused(
        op().key_lengths(&zeros(b, &[2], U32)).forward(&xs),
        &["softmax: key_lengths", "[2, 4]", "got [2]"],
    );
    let setters: [(fn(_, &_) -> Softmax, _); 2] = [
        (Softmax::alibi, "softmax: alibi"),
        (Softmax::sinks, "softmax: sinks"),
    ];
    for (set, name) in setters {
        refused(
            set(op(), &zeros(b, &[4], U32)).forward(&xs),
            &[name, "f32", "got u32"],
        );
        let none = per_head.narrow(0, 0, 0)?;
        for wrong in [
            zeros(b, &[3], F32),
            zeros(b, &[8], F32),
            zeros(b, &[4, 1], F32),
            zeros(b, &[], F32),
            none,
        ] {
            refused(
                set(op(), &wrong).forward(&xs),
                &[name, "[heads]", &format!("got {:?}", wrong.dims())],
            );
        }
    }
    Ok(())
}
