//! The settings of a CUDA or ROCm client.

use std::sync::{Mutex, PoisonError};

use crate::{Error, PlatformKind, Result, platform::select::variable};

/// `None` leaves a setting to the plugin.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct GpuOptions {
    pub memory_fraction: Option<f32>,
    pub preallocate: Option<bool>,
    pub visible: Option<Vec<usize>>,
}

impl GpuOptions {
    /// Checks the settings, and fills in those that the environment has.
    pub fn resolve(&self) -> Result<GpuOptions> {
        self.resolve_with(variable)
    }

    /// Runs `create`, unless an earlier client of this process saw other GPUs: the plugin would silently give those again.
    pub fn claim<T>(&self, kind: PlatformKind, create: impl FnOnce() -> Result<T>) -> Result<T> {
        static FIRST: Mutex<Vec<(PlatformKind, Option<Vec<usize>>)>> = Mutex::new(Vec::new());

        let mut first = FIRST.lock().unwrap_or_else(PoisonError::into_inner);
        let known = first.iter().find(|it| it.0 == kind).map(|it| &it.1);
        if let Some(theirs) = known.filter(|&theirs| *theirs != self.visible) {
            let name = |gpus: &Option<_>| {
                gpus.as_ref()
                    .map_or("all GPUs".into(), |it: &Vec<usize>| format!("the GPUs {it:?}"))
            };
            return Err(Error::Unsupported(format!(
                "this process has opened {}, and its {kind} plugin cannot change to {}\n  help: open all that it needs at first, and pick one with `LoadOptions::device`",
                name(theirs),
                name(&self.visible)
            )));
        }
        let (is_first, client) = (known.is_none(), create()?);
        first.extend(is_first.then(|| (kind, self.visible.clone())));
        Ok(client)
    }

    fn resolve_with(&self, variable: impl Fn(&str) -> Option<String>) -> Result<GpuOptions> {
        let setting = |given: Option<String>, name, variable_name| match given {
            Some(text) => Some((name, text)),
            None => Some((variable_name, variable(variable_name)?)),
        };
        let list =
            |gpus: &Vec<usize>| gpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let fraction = self.memory_fraction.map(|fraction| fraction.to_string());
        let preallocate = self.preallocate.map(|enabled| enabled.to_string());
        Ok(GpuOptions {
            memory_fraction: parse(
                setting(fraction, "the GPU memory fraction", "ZMLC_GPU_MEMORY_FRACTION"),
                "a number above 0 and at most 1",
                |text| text.parse().ok().filter(|&fraction| 0.0 < fraction && fraction <= 1.0),
            )?,
            preallocate: parse(
                setting(preallocate, "GPU preallocation", "ZMLC_GPU_PREALLOCATE"),
                "true, false, 1 or 0",
                switch,
            )?,
            visible: parse(
                setting(
                    self.visible.as_ref().map(list),
                    "the list of visible GPUs",
                    "ZMLC_VISIBLE_GPUS",
                ),
                "one or more different GPU numbers below 1024, such as 0,2",
                ordinals,
            )?,
        })
    }
}

fn parse<T>(
    setting: Option<(&'static str, String)>,
    expected: &str,
    read: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>> {
    let Some((name, value)) = setting else { return Ok(None) };
    read(value.trim()).map(Some).ok_or_else(|| Error::Setting {
        name,
        value,
        expected: expected.into(),
    })
}

fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "1" => Some(true),
        "false" | "0" => Some(false),
        _ => None,
    }
}

/// Sorted, which is how the plugin lists its devices whatever the order.
fn ordinals(text: &str) -> Option<Vec<usize>> {
    let ordinal = |item: &str| item.trim().parse().ok().filter(|&ordinal| ordinal < 1024);
    let mut all: Vec<usize> = text.split(',').map(ordinal).collect::<Option<_>>()?;
    all.sort_unstable();
    all.windows(2).all(|pair| pair[0] != pair[1]).then_some(all)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_gpus_of_the_first_client_can_be_opened_again() {
        let only = |gpu| GpuOptions { visible: Some(vec![gpu]), ..GpuOptions::default() };
        let open = |options: GpuOptions| options.claim(PlatformKind::Rocm, || Ok(()));
        assert!(only(7).claim(PlatformKind::Rocm, || Err::<(), _>(Error::Forked)).is_err());
        open(only(1)).and(open(only(1))).unwrap();
        let error = open(GpuOptions::default()).unwrap_err().to_string();
        assert!(error.contains("opened the GPUs [1]") && error.contains("to all GPUs"), "{error}");
    }

    #[test]
    fn options_win_over_variables() {
        let variable = |name: &str| match name {
            "ZMLC_GPU_MEMORY_FRACTION" => Some("0.25".into()),
            "ZMLC_GPU_PREALLOCATE" => Some("0".into()),
            _ => Some(" 2, 0".into()),
        };
        let options = |fraction, preallocate, visible: &[usize]| GpuOptions {
            memory_fraction: Some(fraction),
            preallocate: Some(preallocate),
            visible: Some(visible.into()),
        };
        let (unset, given) = (GpuOptions::default(), options(0.1, true, &[1]));
        assert_eq!(unset.resolve_with(variable).unwrap(), options(0.25, false, &[0, 2]));
        assert_eq!(given.resolve_with(variable).unwrap(), given);
        assert_eq!(unset.resolve_with(|_| None).unwrap(), unset);
    }
}
