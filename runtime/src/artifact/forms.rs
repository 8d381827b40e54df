//! Which of a program's lowered forms a device can run.

use crate::{Executable, Platform, PlatformKind, Result, Target};

/// The name of the form that holds zmlc's CUDA kernels. Any other has its platform's name.
pub const PTX_FORM: &str = "cuda-ptx";

/// The first architecture whose tensor cores take bf16.
pub(super) const LEAST_FOR_PTX: &str = "sm_80";

/// The names of the forms for a device, best first.
pub fn forms_for(kind: PlatformKind, architecture: &str) -> Vec<&'static str> {
    let number = |name: &str| name.strip_prefix("sm_")?.parse::<u32>().ok();
    let takes_ptx = kind == PlatformKind::Cuda && number(architecture) >= number(LEAST_FOR_PTX);
    takes_ptx.then_some(PTX_FORM).into_iter().chain([kind.name()]).collect()
}

/// Likewise for a target's devices.
pub fn forms_for_target(target: &Target) -> Vec<&'static str> {
    target.platform().map_or(Vec::new(), |kind| forms_for(kind, &architecture_of(target)))
}

/// That of a target's devices.
pub fn architecture_of(target: &Target) -> String {
    target.machine("", 1).device
}

/// That of the platform's devices, such as `sm_90`.
pub fn architecture(platform: &Platform) -> Result<String> {
    Ok(platform.machine()?.device)
}

/// How far a kernel's results may be from the plain form's, as a share of their length. Rounding to bf16 stays well within it.
const TOLERANCE: f32 = 0.03;

/// Runs a program that gives that distance for some of the CUDA kernels, and warns unless all are near.
pub fn passes_trial(trial: Result<Executable>) -> bool {
    let faults = || -> Result<Vec<String>> {
        let (results, mut faults) = (trial?.call(())?, Vec::new());
        for (name, distance) in results.leaves() {
            let distance =
                distance.to_vec::<f32>()?.into_iter().find(|it| !(..=TOLERANCE).contains(it));
            faults.extend(distance.map(|it| format!("{name} is off by {it} of its result")));
        }
        Ok(faults)
    };
    let faults = faults().unwrap_or_else(|error| vec![error.to_string()]);
    if !faults.is_empty() {
        tracing::warn!(
            "zmlc's CUDA kernels failed their trial on this card, so the slower plain form runs instead: {}",
            faults.join("; ")
        );
    }
    faults.is_empty()
}

#[test]
fn only_cards_with_bf16_get_the_kernels() {
    let first = |architecture| forms_for(PlatformKind::Cuda, architecture)[0];
    assert_eq!(
        ["sm_75", "sm_80", "sm_120", "other"].map(first),
        ["cuda", PTX_FORM, PTX_FORM, "cuda"]
    );
    assert_eq!(forms_for(PlatformKind::Rocm, "gfx942"), ["rocm"]);
}
