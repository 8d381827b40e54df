//! The text of `/metrics`.

use std::sync::atomic::Ordering;

use prometheus::{IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder};

use crate::{
    metrics::{Metrics, registered},
    models::{Kind, Model},
};

pub(crate) fn render(metrics: &Metrics, models: &[Model]) -> prometheus::Result<String> {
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
        ("zmlc_preemptions_total", "Generations that had to wait again because the cache was full"),
        ("zmlc_drafted_tokens_total", "Guessed tokens that were checked"),
        ("zmlc_accepted_tokens_total", "Guessed tokens that were right"),
    ]
    .map(|(name, help)| registered(&now, IntCounterVec::new(Opts::new(name, help), &["model"])));
    for Model { id, kind, .. } in models {
        let in_flight = match kind {
            Kind::Generator(model) => {
                let it = model.engine.stats();
                let counts = [
                    it.prompt_tokens,
                    it.cached_tokens,
                    it.generated_tokens,
                    it.steps,
                    it.preemptions,
                    it.drafted_tokens,
                    it.accepted_tokens,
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
                let [_, _, _, steps, ..] = &totals;
                steps.with_label_values(&[id]).inc_by(model.steps.load(Ordering::Relaxed));
                model.places.in_flight()
            }
        };
        held.with_label_values(&[id]).set(in_flight as i64);
    }
    TextEncoder::new().encode_to_string(&[metrics.registry.gather(), now.gather()].concat())
}
