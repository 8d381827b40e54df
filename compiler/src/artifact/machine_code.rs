//! Finds what x86-64 code really needs, by decoding it.
//!
//! XLA's ISA limit removes only vector extensions. Scalar ones that the build machine has, such as
//! BMI2, stay enabled, and code that uses one would die on a lesser machine of the same level.

use std::collections::BTreeSet;

use iced_x86::{CpuidFeature as Feature, Decoder, DecoderOptions};
use memchr::memmem;
use object::{File, Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};
use zmlc_runtime::internal::{Compiled, host_features};

/// Adds to the needs of x86-64 code whatever else it uses, and gives that.
pub(super) fn record_needs(Compiled { code, needs, .. }: &mut Compiled) -> Vec<String> {
    if needs.device != "x86_64" {
        return Vec::new();
    }
    let used: BTreeSet<String> = objects(code).flat_map(|object| features(&object)).collect();
    let beyond: Vec<String> = used.difference(&needs.features).cloned().collect();
    needs.features.extend(beyond.clone());
    clear_feature_list(code);
    beyond
}

/// The functions of each object file that uses more than the code's stated needs.
pub(super) fn functions_beyond_needs(Compiled { code, needs, .. }: &Compiled) -> Vec<String> {
    let beyond = |object: &File<'_>| {
        needs.device == "x86_64" && !features(object).is_subset(&needs.features)
    };
    let mut names = Vec::new();
    for object in objects(code).filter(beyond) {
        let functions =
            object.symbols().filter(|it| it.kind() == SymbolKind::Text && it.is_definition());
        names.extend(functions.filter_map(|function| function.name().ok().map(String::from)));
    }
    names
}

/// The object files inside a serialized CPU executable.
fn objects(executable: &[u8]) -> impl Iterator<Item = File<'_>> {
    memmem::find_iter(executable, b"\x7fELF\x02\x01")
        .filter_map(|start| File::parse(&executable[start..]).ok())
}

fn features(object: &File<'_>) -> BTreeSet<String> {
    let mut used = BTreeSet::new();
    for code in object.sections().filter(|section| section.kind() == SectionKind::Text) {
        let instructions = Decoder::new(64, code.data().unwrap_or_default(), DecoderOptions::NONE);
        used.extend(instructions.into_iter().flat_map(|instruction| instruction.cpuid_features()));
    }
    let host = host_features();
    let mut names = BTreeSet::new();
    for feature in used.into_iter().filter(|&feature| !is_baseline(feature)) {
        match host.get(&rust_name(feature)) {
            Some(name) => names.insert(name.clone()),
            // Something that cannot be tested for at load time: ask for a machine like this one.
            None => return host,
        };
    }
    names
}

fn is_baseline(feature: Feature) -> bool {
    use Feature::*;
    matches!(
        feature,
        INTEL8086
            | INTEL186
            | INTEL286
            | INTEL386
            | INTEL486
            | X64
            | CMOV
            | CX8
            | MULTIBYTENOP
            | PAUSE
            | FPU
            | FPU287
            | FPU387
            | MMX
            | SSE
            | SSE2
    )
}

fn rust_name(feature: Feature) -> String {
    match feature {
        Feature::SSE4_1 => "sse4.1".into(),
        Feature::SSE4_2 => "sse4.2".into(),
        other => format!("{other:?}").replace('_', "").to_lowercase(),
    }
}

/// Overwrites XLA's own list of the build machine's features with ones that every x86-64 has.
///
/// The loader logs an error for each listed feature that it lacks, used or not. The manifest holds
/// the true list, which is checked before XLA sees the code. Another layout is left as it is.
fn clear_feature_list(executable: &mut [u8]) {
    const TRIPLE: &[u8] = b"\x0a\x18x86_64-unknown-linux-gnu\x12";
    let mut locate = || {
        let cpu = memmem::rfind(executable, TRIPLE)? + TRIPLE.len();
        let field = cpu + 1 + usize::from(*executable.get(cpu)?);
        let (start, len) = match *executable.get(field..field + 3)? {
            [0x1a, low @ 0x80..=0xff, high @ 0..0x80] => {
                (field + 3, usize::from(low & 0x7f) | usize::from(high) << 7)
            }
            [0x1a, len @ 16..0x80, _] => (field + 2, usize::from(len)),
            _ => return None,
        };
        let list = executable.get_mut(start..start + len)?;
        memmem::find(list, b"sse2")?;
        // Keeping the length keeps every enclosing message valid.
        let long = (len + 1) % 4;
        let filler = "sse2,".repeat(long) + &"sse,".repeat((len + 1 - 5 * long) / 4);
        list.copy_from_slice(&filler.as_bytes()[..len]);
        Some(())
    };
    locate();
}
