//! Which of a program's lowered forms a device can run.

use crate::{Platform, PlatformKind, Result, Target};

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
    target.platform().map_or(Vec::new(), |kind| forms_for(kind, &target.machine("", 1).device))
}

/// That of the platform's devices, such as `sm_90`.
pub fn architecture(platform: &Platform) -> Result<String> {
    Ok(platform.machine()?.device)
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
