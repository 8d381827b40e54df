//! Running an op under its name and the user's line, and keeping a trace's first mistake.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind},
};
use zmlc_runtime::{Size, shapes::take_misread};

use super::state::{CURRENT, Site, Trace, with};
use crate::{
    Tensor, TraceError,
    error::{Fault, refuse},
    intern,
    tensor::Origin,
};

thread_local! {
    /// A mistake made outside a trace that left no tensor to carry it. The next trace reports it.
    static DEFERRED: Cell<Option<TraceError>> = const { Cell::new(None) };
}

const EARLIER_FAILURE: &str = "it is the result of an op that failed in another trace";

impl Trace {
    fn fail(&mut self, Fault(problem): Fault) {
        if let (None, Some(site)) = (&self.error, &self.site) {
            let operands = site.operands.iter().map(Tensor::to_string).collect();
            self.error = Some(TraceError {
                op: site.op,
                problem,
                operands,
                location: site.location,
                label: self.label,
            });
        }
    }
}

/// Runs `body` with `fresh` as the trace, setting aside any that is already being recorded. `body` gives
/// `None` only after an op has failed.
pub(crate) fn record<R>(
    mut fresh: Trace,
    body: impl FnOnce() -> Option<R>,
) -> Result<(R, Trace), TraceError> {
    fresh.error = DEFERRED.take();
    take_misread();
    let outer = CURRENT.replace(Some(fresh));
    let outcome = catch_unwind(AssertUnwindSafe(body));
    let mut trace = CURRENT.replace(outer).unwrap_or_default();
    match (trace.error.take(), outcome) {
        // After a mistake shapes are meaningless, so a panic that follows is only its symptom.
        (Some(error), _) => Err(error),
        (None, Err(panic)) => resume_unwind(panic),
        (None, Ok(result)) => Ok((result.expect("a failed op leaves an error"), trace)),
    }
}

/// Fails the current trace, or else this thread's next one.
#[track_caller]
pub(crate) fn report(name: &'static str, operand: Tensor, fault: Fault) {
    if CURRENT.with_borrow(Option::is_some) {
        return op_or(name, &[operand], drop, || Err(fault));
    }
    let error = TraceError {
        op: name,
        problem: fault.0,
        operands: vec![operand.to_string()],
        location: Location::caller(),
        label: None,
    };
    DEFERRED.set(DEFERRED.take().or(Some(error)));
}

/// Runs an op that gives one tensor. See [`op_or`].
#[track_caller]
pub(crate) fn op(
    name: &'static str,
    operands: &[Tensor],
    build: impl FnOnce() -> Result<Tensor, Fault>,
) -> Tensor {
    op_or(name, operands, |failed| failed, build)
}

/// Runs `build` as the op `name` at the caller's line. If that or anything before it failed,
/// `fallback` makes a result out of a stand-in tensor, and the trace keeps the first error.
#[track_caller]
pub(crate) fn op_or<R>(
    name: &'static str,
    operands: &[Tensor],
    fallback: impl FnOnce(Tensor) -> R,
    build: impl FnOnce() -> Result<R, Fault>,
) -> R {
    op_at(Location::caller(), name, operands, fallback, build)
}

/// [`op_or`] with an explicit line, for use inside closures, which `#[track_caller]` cannot see through.
pub(crate) fn op_at<R>(
    location: &'static Location<'static>,
    name: &'static str,
    operands: &[Tensor],
    fallback: impl FnOnce(Tensor) -> R,
    build: impl FnOnce() -> Result<R, Fault>,
) -> R {
    let outermost = match enter(name, operands, location) {
        Ok(outermost) => outermost,
        Err(stand_in) => return fallback(stand_in),
    };
    let is_sound = outermost.then(take_misread).flatten().map_or(Ok(()), |size| Err(misread(size)));
    let outcome = is_sound
        .and(operands.iter().try_for_each(|&operand| usable(operand)))
        .and_then(|()| build());
    leave(outermost, outcome).unwrap_or_else(|| fallback(Tensor::failed(EARLIER_FAILURE)))
}

pub(crate) fn misread(size: Size) -> Fault {
    Fault(format!(
        "the size {size} varies, but was read as a plain number\nread it with `Tensor::size`, which ops take in a number's place"
    ))
}

fn usable(operand: Tensor) -> Result<(), Fault> {
    match operand.origin {
        Origin::Failed(reason) => refuse!("an operand has no value: {reason}"),
        _ => Ok(()),
    }
}

fn enter(
    op: &'static str,
    operands: &[Tensor],
    location: &'static Location<'static>,
) -> Result<bool, Tensor> {
    CURRENT.with_borrow_mut(|current| match current {
        None => Err(operands.iter().copied().find(|&operand| usable(operand).is_err()).unwrap_or_else(|| {
            let reason = format!("`{op}` ran outside a trace, at {location}\nops work only inside the traced function, on its thread");
            Tensor::failed(intern::text(reason))
        })),
        Some(Trace { error: Some(_), .. }) => Err(Tensor::failed(EARLIER_FAILURE)),
        Some(Trace { site: Some(_), .. }) => Ok(false),
        Some(Trace { site, .. }) => {
            *site = Some(Site { op, operands: operands.to_vec(), location });
            Ok(true)
        }
    })
}

fn leave<R>(outermost: bool, outcome: Result<R, Fault>) -> Option<R> {
    CURRENT.with_borrow_mut(|current| {
        let trace = current.as_mut()?;
        let misread = take_misread().map(|size| {
            Fault(format!("it cannot work along an axis whose size varies, as {size} does"))
        });
        let result = misread.map_or(outcome, Err).map_err(|fault| trace.fail(fault)).ok();
        if outermost {
            trace.site = None;
        }
        result
    })
}

/// Whether the user's own code is running, in a trace.
pub(crate) fn is_between_ops() -> bool {
    with(|trace| Ok(trace.site.is_none())).unwrap_or(false)
}

/// The name of the op that the user called.
pub(crate) fn current_op() -> Result<&'static str, Fault> {
    with(|trace| Ok(trace.site.as_ref().map_or("", |site| site.op)))
}

/// Runs user code from inside an op, so that its own ops report their own names and lines.
pub(crate) fn as_user<R>(body: impl FnOnce() -> R) -> R {
    let site = with(|trace| Ok(trace.site.take())).ok().flatten();
    let result = body();
    let _ = with(|trace| Ok(std::mem::replace(&mut trace.site, site)));
    result
}

/// Records the ops of `body` under `label`, which errors then show in place of a line of Rust.
/// An importer gives it the name of the node that it is translating.
///
/// It fails if the trace has failed, so that the caller can stop there.
///
/// ```
/// use zmlc_compiler::{labelled, prelude::*};
///
/// let wrong = trace_fn(|x| labelled("layer 3", || x.sum(5)).unwrap_or(x), shape![2; f32]);
/// assert!(wrong.unwrap_err().to_string().ends_with("at layer 3"));
/// ```
pub fn labelled<R>(label: &str, body: impl FnOnce() -> R) -> Result<R, TraceError> {
    let outer = with(|trace| Ok(trace.label.replace(intern::text(label.into())))).ok().flatten();
    let result = body();
    // That reports a size which the body read as a plain number.
    op_or("size", &[], drop, || Ok(()));
    let error = with(|trace| {
        trace.label = outer;
        Ok(trace.error.clone())
    });
    error.ok().flatten().map_or(Ok(result), Err)
}

/// Runs `body` in a block that is then dropped, to learn what it gives. A mistake in it does not fail the trace.
pub fn rehearsed<R>(body: impl FnOnce() -> R) -> Result<R, TraceError> {
    let is_sound =
        with(|trace| trace.open(Vec::new()).map(|_| trace.error.is_none())).unwrap_or(false);
    let result = body();
    let error = with(|trace| {
        trace.frames.pop();
        Ok(if is_sound { trace.error.take() } else { trace.error.clone() })
    });
    error.ok().flatten().map_or(Ok(result), Err)
}
