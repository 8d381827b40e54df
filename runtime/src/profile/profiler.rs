//! Where a call's time goes.

use std::{cmp::Reverse, collections::HashMap, fmt, sync::Arc, time::Duration};

use zmlc_ffi::internal::{Bindings, Stopwatch};
use zmlc_shape::Escaped;

use crate::{Arg, Executable, Result, Value};

/// Calls an [`Executable`] and adds up the time of each kernel and custom op. It displays as a table.
///
/// The plugin cannot time XLA's own ops one by one. Each stretch of them is known by the timed op that follows it.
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
        ops.sort_by_key(|op| Reverse(op.time + op.xla_before));
        ops
    }

    /// The time in XLA after each run's last op, summed. That is all the time of a program that has none.
    pub fn xla_after(&self) -> Duration {
        self.trailing
    }

    /// All the time outside kernels and custom ops, summed: XLA's own ops, and PJRT's work on each call.
    pub fn xla_time(&self) -> Duration {
        self.ops.values().map(|op| op.xla_before).sum::<Duration>() + self.trailing
    }
}

/// Figures are for one run, on average.
impl fmt::Display for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ops, runs) = (self.ops(), f64::from(self.runs.max(1)));
        let total = ops.iter().map(|op| op.time).sum::<Duration>() + self.xla_time();
        let share = |time: Duration| 100.0 * time.as_secs_f64() / total.as_secs_f64().max(1e-12);
        writeln!(f, "{:>6} {:>6} {:>10}  op", "share", "calls", "µs")?;
        for Row { name, calls, time } in rows(&ops, self.trailing, total) {
            let calls = calls.map_or(String::new(), |calls| format!("{:.0}", calls as f64 / runs));
            let micros = time.as_secs_f64() * 1e6 / runs;
            writeln!(f, "{:>5.1}% {calls:>6} {micros:>10.1}  {}", share(time), Escaped(&name))?;
        }
        writeln!(f, "XLA's rows come to {:.1}%", share(self.xla_time()))
    }
}

struct Row {
    name: String,
    /// XLA's rows have none.
    calls: Option<u64>,
    time: Duration,
}

/// The longest first. XLA's stretches of under 1% share a row, since every call has a little before it.
fn rows(ops: &[OpTime], trailing: Duration, total: Duration) -> Vec<Row> {
    let xla = |place: &str, time| Row { name: format!("XLA, {place}"), calls: None, time };
    let before = ops.iter().map(|op| xla(&format!("before {}", op.name), op.xla_before));
    let end = xla(if ops.is_empty() { "the whole program" } else { "at the end" }, trailing);
    let (mut rows, short): (Vec<Row>, Vec<Row>) =
        before.chain([end]).partition(|row| row.time >= total / 100);
    if !short.is_empty() {
        rows.push(xla("elsewhere", short.iter().map(|row| row.time).sum()));
    }
    rows.extend(ops.iter().map(|op| Row {
        name: op.name.clone(),
        calls: Some(op.calls),
        time: op.time,
    }));
    rows.sort_by_key(|row| Reverse(row.time));
    rows
}

#[test]
fn xla_has_rows_of_its_own() {
    let ms = Duration::from_millis;
    let op = |name: &str, time, before| OpTime {
        name: name.into(),
        calls: 1,
        time: ms(time),
        xla_before: ms(before),
    };
    let rows = rows(&[op("norm", 20, 600), op("dot", 370, 4)], ms(6), ms(1000));
    let rows: Vec<_> = rows.iter().map(|row| (row.name.as_str(), row.time.as_millis())).collect();
    assert_eq!(
        rows,
        [("XLA, before norm", 600), ("dot", 370), ("norm", 20), ("XLA, elsewhere", 10)]
    );
}
