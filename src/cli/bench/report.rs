//! Showing measurements.

use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use zmlc_runtime::{AllocatorStats, OpTime, Profiler};

use crate::cli::console::{bytes, say};

/// What was measured of one bucket. Memory is in bytes.
pub(super) struct Report {
    pub form: String,
    pub compiled: bool,
    pub load: Duration,
    pub first_call: Duration,
    /// Those after the first, sorted; there is at least one.
    pub calls: Vec<Duration>,
    pub profiler: Option<Profiler>,
    pub peak: u64,
    pub allocator: Option<AllocatorStats>,
    pub weights: u64,
    pub temporaries: u64,
}

impl Report {
    /// Percentiles by nearest rank, so that each is the time of a real call.
    fn latencies(&self) -> [(&'static str, Duration); 5] {
        [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)].map(|(name, percent)| {
            (name, self.calls[(self.calls.len() * percent).div_ceil(100).saturating_sub(1)])
        })
    }

    pub fn print(&self, title: &str) -> Result<()> {
        let Report { form, load, first_call, .. } = self;
        let compiled = if self.compiled { ", compiled here" } else { "" };
        let latencies = self.latencies().map(|(name, time)| format!("{name} {time:.2?}"));
        let [peak, weights, temporaries] = [self.peak, self.weights, self.temporaries].map(bytes);
        say!("{title}")?;
        say!("  load:       {load:.2?} ({form}{compiled})")?;
        say!("  first call: {first_call:.2?}")?;
        say!("  latency:    {} (runs: {})", latencies.join(", "), self.calls.len())?;
        say!("  memory:     peak {peak}, weights {weights}, temporaries {temporaries}")?;
        if let Some(stats) = self.allocator {
            let [peak, pool, limit] = [stats.peak, stats.pool, stats.limit]
                .map(|figure| figure.map_or("unknown".into(), |figure| bytes(figure).to_string()));
            say!("  allocator:  peak {peak}, pool {pool}, limit {limit}")?;
        }
        let table = self.profiler.as_ref().map(Profiler::to_string).unwrap_or_default();
        Ok(table.lines().try_for_each(|line| say!("  {line}"))?)
    }

    pub fn json(&self) -> serde_json::Value {
        let ms = |time: Duration| time.as_nanos() as f64 / 1e6;
        let latencies = self.latencies().map(|(name, time)| (name, ms(time)));
        let mut row = json!({
            "form": self.form,
            "compiled": self.compiled,
            "load_ms": ms(self.load),
            "first_call_ms": ms(self.first_call),
            "runs": self.calls.len(),
            "latency_ms": serde_json::Value::from_iter(latencies),
            "memory": { "peak": self.peak, "weights": self.weights, "temporaries": self.temporaries },
        });
        if let Some(stats) = self.allocator {
            row["allocator"] =
                json!({ "peak": stats.peak, "pool": stats.pool, "limit": stats.limit });
        }
        if let Some(profiler) = &self.profiler {
            let each = |time: Duration| ms(time) / f64::from(profiler.runs());
            let op = |op: OpTime| {
                let calls = op.calls as f64 / f64::from(profiler.runs());
                json!({ "name": op.name, "calls": calls, "ms": each(op.time), "xla_before_ms": each(op.xla_before) })
            };
            row["ops"] = profiler.ops().into_iter().map(op).collect();
            row["xla_after_ms"] = json!(each(profiler.xla_after()));
            row["xla_ms"] = json!(each(profiler.xla_time()));
        }
        row
    }
}
