//! What `/metrics` reports. docs/http.md lists each.

use std::time::Duration;

use axum::http::StatusCode;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, Opts, Registry,
    core::Collector, exponential_buckets,
};

pub(crate) struct Metrics {
    pub registry: Registry,
    requests: IntCounterVec,
    response: HistogramVec,
    first_token: HistogramVec,
    batch: HistogramVec,
    truncated: IntCounterVec,
}

/// Names and labels are constants, so none of this can fail.
pub(crate) fn registered<C: Collector + Clone + 'static>(
    registry: &Registry,
    made: prometheus::Result<C>,
) -> C {
    let made = made.and_then(|it| registry.register(Box::new(it.clone())).map(|()| it));
    made.expect("the metric is well formed")
}

impl Metrics {
    pub fn new() -> Metrics {
        let registry = Registry::new();
        let histogram = |name, help, label, (first, count)| {
            let options = exponential_buckets(first, 2.0, count)
                .map(|it| HistogramOpts::new(name, help).buckets(it));
            registered(&registry, options.and_then(|it| HistogramVec::new(it, &[label])))
        };
        let requests = Opts::new("zmlc_requests_total", "Requests that were answered");
        let truncated = Opts::new("zmlc_truncated_texts_total", "Texts that were cut to fit");
        Metrics {
            truncated: registered(&registry, IntCounterVec::new(truncated, &["model"])),
            requests: registered(&registry, IntCounterVec::new(requests, &["route", "status"])),
            response: histogram(
                "zmlc_response_seconds",
                "Time until a response starts",
                "route",
                (0.001, 18),
            ),
            first_token: histogram(
                "zmlc_first_token_seconds",
                "Time until a generation's first token",
                "model",
                (0.001, 18),
            ),
            batch: histogram(
                "zmlc_batch_requests",
                "Requests that were run together",
                "model",
                (1.0, 8),
            ),
            registry,
        }
    }

    pub fn answered(&self, route: &str, status: StatusCode, time: Duration) {
        self.requests.with_label_values(&[route, status.as_str()]).inc();
        self.response.with_label_values(&[route]).observe(time.as_secs_f64());
    }

    pub fn first_token(&self, model: &str) -> Histogram {
        self.first_token.with_label_values(&[model])
    }

    pub fn batch(&self, model: &str) -> Histogram {
        self.batch.with_label_values(&[model])
    }

    pub fn truncated(&self, model: &str) -> IntCounter {
        self.truncated.with_label_values(&[model])
    }
}
