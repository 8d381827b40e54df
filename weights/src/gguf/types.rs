//! GGML's numbering of tensor types.

use zmlc_shape::{DType, Quantization};

use crate::{
    Storage,
    error::{Fault, fault},
};

const UNSUPPORTED: &[(u32, &str)] = &[
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
];

pub(super) fn storage(code: u32) -> Result<Storage, Fault> {
    Ok(match code {
        0 => Storage::Dense(DType::F32),
        1 => Storage::Dense(DType::F16),
        24 => Storage::Dense(DType::I8),
        25 => Storage::Dense(DType::I16),
        26 => Storage::Dense(DType::I32),
        27 => Storage::Dense(DType::I64),
        28 => Storage::Dense(DType::F64),
        30 => Storage::Dense(DType::BF16),
        _ if let Some(&blocks) = Quantization::ALL.iter().find(|it| it.number() == Some(code)) => {
            Storage::Blocks(blocks)
        }
        _ => {
            let known = UNSUPPORTED.iter().find(|(theirs, _)| *theirs == code);
            let name = known.map_or_else(|| code.to_string(), |(_, name)| (*name).to_owned());
            let ours: Vec<_> =
                Quantization::ALL.iter().filter_map(|it| it.number().map(|_| it.name())).collect();
            return Err(fault!(
                "GGML type {name} is not supported\n  help: the supported block types are {}",
                ours.join(", ")
            ));
        }
    })
}
