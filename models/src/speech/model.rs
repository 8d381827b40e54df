use zmlc_compiler::{
    nn::{Attention, Conv, Embedding, KvCache, LayerNorm},
    ops::Convolution,
    prelude::*,
};

use crate::{
    blocks::Rows,
    blocks::{Activation, Heads, Layers, Memory, Mlp, MultiHead, look_up, through_layers},
};

const PROJECTIONS: [&str; 4] = ["q_proj", "k_proj", "v_proj", "out_proj"];

/// That of the encoder or of the decoder.
pub(super) struct Config {
    pub layers: usize,
    pub heads: usize,
    pub activation: Activation,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Encoder {
    conv1: Conv,
    conv2: Conv,
    #[module(rename = "embed_positions.weight")]
    #[axes(s, d)]
    pub positions: Tensor,
    #[module(len = config.layers)]
    layers: Vec<Layer>,
    layer_norm: LayerNorm,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Decoder {
    embed_tokens: Embedding,
    pub embed_positions: Embedding,
    #[module(len = config.layers)]
    pub layers: Vec<DecoderLayer>,
    layer_norm: LayerNorm,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct Layer {
    self_attn_layer_norm: LayerNorm,
    #[module(config = Heads(PROJECTIONS, config.heads))]
    pub self_attn: MultiHead,
    final_layer_norm: LayerNorm,
    #[module(flatten, config = Layers(&["fc1", "fc2"], config.activation))]
    mlp: Mlp,
}

#[derive(Debug, Module)]
#[module(config = Config)]
pub(super) struct DecoderLayer {
    #[module(flatten)]
    pub own: Layer,
    encoder_attn_layer_norm: LayerNorm,
    #[module(config = Heads(PROJECTIONS, config.heads))]
    pub encoder_attn: MultiHead,
}

impl Encoder {
    /// Halves the frames `s` of the mel bands `d`.
    pub fn forward(&self, features: Tensor) -> Tensor {
        let convolve = |conv: &Conv, x, stride: usize| {
            conv.clone()
                .with(Convolution::new().axes("d", ["s"]).stride(stride).pad(1))
                .forward(x)
                .gelu()
        };
        let x = convolve(&self.conv2, convolve(&self.conv1, features, 1), 2)
            + self.positions.convert(DType::F32);
        let layer = |layer: &Layer, x| {
            layer.feed(
                x + layer
                    .self_attn
                    .forward(layer.self_attn_layer_norm.forward(x), &Attention::new()),
            )
        };
        self.layer_norm.forward(self.layers.iter().fold(x, |x, each| each.call(layer, x)))
    }
}

impl Decoder {
    /// All that its attention takes.
    pub fn rows(&self, encoder: &Encoder) -> Vec<Rows> {
        let of = |layer: &DecoderLayer| {
            let [own, asking, heard] = [
                &layer.own.self_attn_layer_norm,
                &layer.encoder_attn_layer_norm,
                &encoder.layer_norm,
            ]
            .map(Rows::of_layer_norm);
            [layer.own.self_attn.rows(&own, &own), layer.encoder_attn.rows(&asking, &heard)]
        };
        self.layers.iter().flat_map(of).flatten().collect()
    }

    /// How much each token of a text looks at each frame, in these `heads`, which are each a layer and a head in it.
    pub fn align(&self, ids: Tensor, memory: Memory, heads: &[[usize; 2]]) -> Tensor {
        let positions = Tensor::arange(("s", ids.dim("s")), DType::I32);
        let (mut x, mut weights) = (
            look_up(&self.embed_tokens, ids) + look_up(&self.embed_positions, positions),
            Vec::new(),
        );
        for (at, (layer, memory)) in self.layers.iter().zip(memory).enumerate() {
            x = x + layer
                .own
                .self_attn
                .forward(layer.own.self_attn_layer_norm.forward(x), &Attention::new().causal());
            let asking = layer.encoder_attn_layer_norm.forward(x);
            weights.extend(
                heads
                    .iter()
                    .filter(|it| it[0] == at)
                    .map(|it| layer.encoder_attn.cross_weights(asking, memory[0], it[1])),
            );
            x = layer
                .own
                .feed(x + layer.encoder_attn.cross(asking, |_| Attention::new(), &[memory]));
        }
        Tensor::stack(weights, 0, "h")
    }

    /// The features of one token of each of several sequences, at their positions. Both lie along `s`.
    pub fn forward(
        &self,
        [ids, starts]: [Tensor; 2],
        memories: Vec<Memory>,
        caches: Vec<Vec<KvCache>>,
    ) -> (Tensor, Vec<Vec<KvCache>>) {
        let x = look_up(&self.embed_tokens, ids) + look_up(&self.embed_positions, starts);
        let each = Vec::from_iter((0..ids.dim("s")).map(|row| starts.at("s", row as isize)));
        let (x, caches) =
            through_layers(&self.layers, (x, memories, caches), |layer, (x, memories, caches)| {
                let normed = layer.own.self_attn_layer_norm.forward(x);
                let (attended, caches) =
                    layer.own.self_attn.cached(normed, |row| (Attention::new(), each[row]), caches);
                let x = x + attended;
                let heard = layer.encoder_attn.cross(
                    layer.encoder_attn_layer_norm.forward(x),
                    |_| Attention::new(),
                    &memories,
                );
                (layer.own.feed(x + heard), caches)
            });
        (self.layer_norm.forward(x), caches)
    }
}

impl Layer {
    fn feed(&self, x: Tensor) -> Tensor {
        (x + self.mlp.forward(self.final_layer_norm.forward(x))).tap("")
    }
}
