//! What `/metrics` reports. docs/serving.md lists each.

use std::{sync::atomic::Ordering, time::Duration};

use axum::http::StatusCode;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGaugeVec, Opts, Registry,
    TextEncoder, core::Collector, exponential_buckets,
};

use crate::models::{Kind, Model};

pub(crate) struct Metrics {
    registry: Registry,
    requests: IntCounterVec,
    response: HistogramVec,
    first_token: HistogramVec,
    batch: HistogramVec,
    truncated: IntCounterVec,
}

/// Names and labels are constants, so none of this can fail.
fn registered<C: Collector + Clone + 'static>(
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

    pub fn render(&self, models: &[Model]) -> prometheus::Result<String> {
        // The models keep these counts themselves.
        let now = Registry::new();
        let [held, running] = [
            ("zmlc_requests_in_flight", "Requests that a model runs or has queued"),
            ("zmlc_generations_running", "Generations that have a place in the batch"),
        ]
        .map(|(name, help)| registered(&now, IntGaugeVec::new(Opts::new(name, help), &["model"])));
        let totals = [
            ("zmlc_prompt_tokens_total", "Tokens in prompts"),
            ("zmlc_cached_tokens_total", "Tokens in prompts that were in the cache already"),
            ("zmlc_generated_tokens_total", "Tokens that were generated"),
            ("zmlc_steps_total", "Steps of the running generations, or of a transcription"),
            (
                "zmlc_preemptions_total",
                "Generations that had to wait again because the cache was full",
            ),
        ]
        .map(|(name, help)| {
            registered(&now, IntCounterVec::new(Opts::new(name, help), &["model"]))
        });
        for Model { id, kind } in models {
            let in_flight = match kind {
                Kind::Generator(model) => {
                    let it = model.engine.stats();
                    let counts = [
                        it.prompt_tokens,
                        it.cached_tokens,
                        it.generated_tokens,
                        it.steps,
                        it.preemptions,
                    ];
                    totals
                        .iter()
                        .zip(counts)
                        .for_each(|(total, count)| total.with_label_values(&[id]).inc_by(count));
                    running.with_label_values(&[id]).set(it.running as i64);
                    it.running + it.waiting
                }
                Kind::Embedder(model) => model.batcher.places.in_flight(),
                Kind::Program(model) => model.batcher.places.in_flight(),
                Kind::Reranker(model) => model.batcher.places.in_flight(),
                Kind::Transcriber(model) => {
                    let [.., steps, _] = &totals;
                    steps.with_label_values(&[id]).inc_by(model.steps.load(Ordering::Relaxed));
                    model.places.in_flight()
                }
            };
            held.with_label_values(&[id]).set(in_flight as i64);
        }
        TextEncoder::new().encode_to_string(&[self.registry.gather(), now.gather()].concat())
    }
}
