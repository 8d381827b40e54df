//! Keeping CPU code within its x86-64 level.
//!
//! XLA's own limit leaves on whatever scalar extensions the build machine has. Where the code turns
//! out to use one, it is compiled again with LLVM told the features of each function that did.

use std::{collections::BTreeSet, io::Write};

use zmlc_runtime::{
    Platform, Target,
    internal::{Compiled, Source, compile_native, with_llvm_option},
};

use super::machine_code;
use crate::Result;

/// A function that is no longer inlined into a confined one shows up in the next round.
const ROUNDS: usize = 3;

/// See [`ArtifactBuilder::around_recompiling`](super::ArtifactBuilder::around_recompiling).
pub(super) type Wrapper = fn(&mut dyn FnMut());

/// Gives the code, and any features beyond the target's that it still needs.
pub(super) fn compile(
    platform: &Platform,
    source: &Source,
    target: &Target,
    wrapper: Option<Wrapper>,
) -> Result<(Compiled, Vec<String>)> {
    let (mut compiled, mut confined) = (compile_native(platform, source, target)?, BTreeSet::new());
    for _ in 0..ROUNDS {
        let before = confined.len();
        confined.extend(machine_code::functions_beyond_needs(&compiled));
        if confined.len() == before {
            break;
        }
        let features = compiled.needs.features.iter().map(|name| format!("+{}", llvm_name(name)));
        let features = features.collect::<Vec<_>>().join(",");
        let table: String =
            confined.iter().map(|name| format!("{name},target-features={features}\n")).collect();
        let Ok(mut file) = tempfile::NamedTempFile::new() else { break };
        let (Ok(()), Some(path)) = (file.write_all(table.as_bytes()), file.path().to_str()) else {
            break;
        };
        let options = with_llvm_option(
            source.options.clone(),
            &compiled.debug_options,
            "-forceattrs-csv-path",
            path,
        );
        let (source, mut again) = (Source { options, ..source.clone() }, None);
        let mut recompile = || again = Some(compile_native(platform, &source, target));
        match wrapper {
            Some(wrapper) => wrapper(&mut recompile),
            None => recompile(),
        }
        let Some(again) = again else { break };
        compiled = again?;
    }
    let beyond = machine_code::record_needs(&mut compiled);
    Ok((compiled, beyond))
}

fn llvm_name(feature: &str) -> &str {
    match feature {
        "bmi1" => "bmi",
        "cmpxchg16b" => "cx16",
        other => other,
    }
}
