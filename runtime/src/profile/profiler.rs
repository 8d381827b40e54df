//! Where a call's time goes.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use zmlc_ffi::internal::{Bindings, Stopwatch};
use zmlc_shape::Escaped;

use crate::{Arg, Executable, Result, Value};

/// Calls an [`Executable`] and adds up the time of each kernel and custom op. It displays as a table.
///
/// The plugin cannot time XLA's own ops one by one. Their time is listed with the next op that is timed.
///
/// ```no_run
/// # fn example(model: &zmlc_runtime::Executable, input: &zmlc_runtime::Array) -> zmlc_runtime::Result<()> {
/// let mut profiler = model.profiler()?;
/// profiler.call(input)?;
/// println!("{profiler}");
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Profiler {
    executable: Executable,
    stopwatch: Arc<Stopwatch>,
    ops: HashMap<String, OpTime>,
    runs: u32,
    trailing: Duration,
}

/// The calls of one kind of op, summed over all of a [`Profiler`]'s runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpTime {
    /// A custom op's name, or a description of a kernel, whose wording may change.
    pub name: String,
    /// How often it was called.
    pub calls: u64,
    /// The time in it.
    pub time: Duration,
    /// The time in XLA that led up to it, since the op before.
    pub xla_before: Duration,
}

impl Executable {
    /// A profiler of this program, with its weights and ops as they are bound now.
    pub fn profiler(&self) -> Result<Profiler> {
        let (stopwatch, mut timed) = (Arc::new(Stopwatch::start()), Bindings::default());
        timed.stopwatch = Some(stopwatch.clone());
        let executable = self.bind_ops(&timed)?;
        Ok(Profiler {
            executable,
            stopwatch,
            ops: HashMap::new(),
            runs: 0,
            trailing: Duration::ZERO,
        })
    }
}

impl Profiler {
    /// [`Executable::call`], timed. A call that fails is not counted.
    pub fn call<'a>(&mut self, args: impl Into<Arg<'a>>) -> Result<Value> {
        self.stopwatch.restart();
        let results = self.executable.call(args)?;
        let (laps, trailing) = self.stopwatch.restart();
        for lap in laps {
            let fresh = |name: &String| OpTime { name: name.clone(), ..OpTime::default() };
            let op = self.ops.entry(lap.name).or_insert_with_key(fresh);
            op.calls += 1;
            op.time += lap.time;
            op.xla_before += lap.before;
        }
        (self.runs, self.trailing) = (self.runs + 1, self.trailing + trailing);
        Ok(results)
    }

    /// The number of calls so far.
    pub fn runs(&self) -> u32 {
        self.runs
    }

    /// Each kind of op, the one with the most time in and before it first.
    pub fn ops(&self) -> Vec<OpTime> {
        let mut ops: Vec<OpTime> = self.ops.values().cloned().collect();
        ops.sort_by_key(|op| std::cmp::Reverse(op.time + op.xla_before));
        ops
    }

    /// The time in XLA after each run's last op, summed. That is all the time of a program that has none.
    pub fn xla_after(&self) -> Duration {
        self.trailing
    }
}

/// Figures are for one run, on average.
impl fmt::Display for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ops, runs) = (self.ops(), f64::from(self.runs.max(1)));
        let total = ops.iter().map(|op| op.time + op.xla_before).sum::<Duration>() + self.trailing;
        let micros = |time: Duration| time.as_secs_f64() * 1e6 / runs;
        let mut row = |cells: [String; 4], name: &str| {
            let [share, calls, time, xla] = cells;
            writeln!(f, "{share:>6} {calls:>6} {time:>10} {xla:>14}  {}", Escaped(name))
        };
        row(["share", "calls", "µs", "XLA before, µs"].map(String::from), "op")?;
        let end =
            OpTime { name: "(the end)".into(), xla_before: self.trailing, ..OpTime::default() };
        for op in ops.iter().chain([&end]) {
            let share = 100.0 * micros(op.time + op.xla_before) / micros(total).max(1e-9);
            let [time, xla] = [op.time, op.xla_before].map(|time| format!("{:.1}", micros(time)));
            row(
                [format!("{share:.1}%"), format!("{:.0}", op.calls as f64 / runs), time, xla],
                &op.name,
            )?;
        }
        Ok(())
    }
}
