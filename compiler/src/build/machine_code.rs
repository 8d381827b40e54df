use zmlc_runtime::{Target, internal::Machine};
pub(super) fn add_features(_code: &[u8], _needs: &mut Machine, _entry: &str, _target: &Target) {}
