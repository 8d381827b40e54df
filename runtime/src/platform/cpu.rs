//! The host's instruction-set features, under Rust's names, and the x86-64 levels.

use std::collections::BTreeSet;

const V2: &[&str] = &["cmpxchg16b", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"];
const V3: &[&str] = &["avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "lzcnt", "movbe"];

/// The features that the x86-64 level of this number guarantees.
pub(crate) fn level_features(level: u8) -> BTreeSet<String> {
    let above = if level >= 3 { V3 } else { &[] };
    V2.iter().chain(above).map(|&feature| feature.to_owned()).collect()
}

pub(crate) fn host_has_level(level: u8) -> bool {
    level_features(level).is_subset(&host_features())
}

/// The features of this processor that generated code might use.
pub fn host_features() -> BTreeSet<String> {
    macro_rules! detect {
        ($detected:ident: $($feature:tt)*) => { vec![$(($feature, std::arch::$detected!($feature))),*] };
    }
    #[cfg(target_arch = "x86_64")]
    let features = detect!(is_x86_feature_detected:
        "cmpxchg16b" "popcnt" "sse3" "sse4.1" "sse4.2" "ssse3" "avx" "avx2" "bmi1" "bmi2" "f16c" "fma" "lzcnt" "movbe"
        "adx" "sse4a" "tbm" "gfni" "pclmulqdq" "vpclmulqdq" "avxvnni" "avxvnniint8" "avxvnniint16" "avxifma"
        "avxneconvert" "avx512f" "avx512bw" "avx512cd" "avx512dq" "avx512vl" "avx512bf16" "avx512fp16" "avx512vnni"
        "avx512vbmi" "avx512vbmi2" "avx512ifma" "avx512bitalg" "avx512vpopcntdq");
    #[cfg(target_arch = "aarch64")]
    let features = detect!(is_aarch64_feature_detected:
        "neon" "fp16" "fhm" "bf16" "dotprod" "i8mm" "lse" "rdm" "rcpc" "fcma" "frintts" "sha3" "sve" "sve2");
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let features: Vec<(&str, bool)> = Vec::new();
    features.into_iter().filter(|&(_, present)| present).map(|(name, _)| name.to_owned()).collect()
}
