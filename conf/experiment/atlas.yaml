# @package _global_
# The published results: three seeds of each layer, under its task's own recipe.
defaults:
  - preview
  - _self_

atlas: false

hydra:
  sweeper:
    grids:
      - &bounded
        +panel: forgetting,real_text
        layer: >-
          based,comba,delta_product,deltanet,gated_deltanet,gated_deltanet2,gla,gsa,ham,head_hybrid,
          hgrn2,hydra_hybrid,in_place_ttt,kaczmarz,kalman,kda,knn,lact,linear_attention,lm2,longmem,
          mamba,mamba2,mamba3,memorizing,memoryllm,mesa,mlstm,mom,nested,retnet,rwkv6,rwkv7,sid,
          sliding_window,streaming_llm,titans,ttt_linear,ttt_mlp
      # Their states grow with the stream, so no budget holds a scored one.
      - &growing
        +panel: forgetting,real_text
        layer: >-
          attention,bottlenecked,expansion_span,forgetting_attention,kv_low_rank,kv_quant,
          log_linear,mla,moba,nsa,paged_attention
        budget: none
      # Training streams are no longer than its default segment.
      - &caching {+panel: "forgetting,real_text", layer: memory_caching, layer.segment: 64, budget: none}
      # The best of each family on `forgetting`, and the best known.
      - &leaders
        +panel: forgetting,real_text
        layer: >-
          gated_deltanet,gla,ham,hgrn2,kda,knn,lact,mamba2,memorizing,mom,sliding_window,ttt_linear
        budget: 1KiB,16KiB
      # The same on `recall`, whose longer delays rank nothing and are a third of a job.
      - <<: [&recall {+panel: recall, delay: "[0,16,256]"}, *bounded]
      - <<: [*recall, *growing]
      - <<: [*recall, *caching]
      - <<: [*recall, *leaders]
      - +panel: state_tracking
        layer: >-
          based,comba,delta_product,deltanet,gated_deltanet,gated_deltanet2,gla,gsa,hgrn2,kaczmarz,
          kalman,kda,linear_attention,mamba,mamba2,mamba3,mesa,mlstm,mom,retnet,rwkv6,rwkv7,
          ttt_linear
      - +panel: state_tracking
        layer: deltanet,gated_deltanet,kda
        layer.negative_eigenvalues: true
      - {+panel: state_tracking, layer: attention, budget: none}
      # The convolutions' histories alone take 1.5 KiB, and h2o needs 8 KiB for 8 facts.
      - +panel: recall_tokens
        layer: gated_deltanet,h2o,layer_hybrid
        budget: 16KiB
      # With its default mini-batch, the pending tokens alone exceed the budget.
      - {+panel: recall_tokens, layer: ttt_e2e, layer.mini_batch: 8, budget: 16KiB}
      - +panel: recall_tokens
        layer: amor,attention,gdwm
        budget: none
      - +panel: table
        layer: explicitlm,knn_lm,moe,pluglm,product_key,token_ffn
        budget: 128KiB
      - +panel: table_tokens
        layer: engram,knn_lm
        budget: 128KiB
