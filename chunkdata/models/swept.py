"""How each model keeps packed documents apart, without and with flash attention.

Written by `python -m tests.sweep --write`. Do not edit it.
"""

TRANSFORMERS = 5, 27
VERDICTS = {
    ("axes", "bounds axes"): """
        cosmos3_edge cosmos3_edge_text ernie4_5_vl_moe ernie4_5_vl_moe_text glm46v glm4v glm4v_moe
        glm4v_moe_text glm4v_text glm_ocr glm_ocr_text paddleocr_vl paddleocr_vl_text
        qwen2_5_omni_text qwen2_5_omni_thinker qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text
    """,
    ("leaks", "leaks"): """
        axk2 axk2+indexed_attention bailing_hybrid+linear_attention bart big_bird bigbird_pegasus
        blenderbot blenderbot-small bloom camembert cpmant data2vec-text deepseek_v32
        deepseek_v32+indexed_attention
        deepseek_v4+compressed_sparse_attention+heavily_compressed_attention evolla
        falcon_mamba+linear_attention florence2 glm5_next+indexed_attention
        glm5_next+indexed_attention+linear_attention glm_moe_dsa glm_moe_dsa+indexed_attention
        hunyuan_vl hy_v4 hy_v4+indexed_attention hy_v4_vl hy_v4_vl+indexed_attention inkling2
        inkling2+hybrid+hybrid_sliding inkling2_loop inkling2_loop+hybrid+hybrid_sliding
        inkling2_loop_text inkling2_loop_text+hybrid+hybrid_sliding inkling2_text
        inkling2_text+hybrid+hybrid_sliding inkling_text inkling_text+hybrid+hybrid_sliding
        jamba+linear_attention kimi_linear+linear_attention kolibri1_1+indexed_attention kosmos-2.5
        mamba+linear_attention marian mbart megatron-bert minimax+linear_attention
        minimax_m3_vl+indexed_attention minimax_m3_vl_text+indexed_attention mistral_large4
        mistral_large4+indexed_attention mpt mvp openai-gpt pegasus plbart prophetnet
        qwen4+indexed_attention qwen4+indexed_attention+linear_attention qwen4_exp+indexed_attention
        qwen4_exp+indexed_attention+linear_attention qwen4_exp_text+indexed_attention
        qwen4_exp_text+indexed_attention+linear_attention qwen4_moe+indexed_attention
        qwen4_moe+indexed_attention+linear_attention qwen4_moe_text+indexed_attention
        qwen4_moe_text+indexed_attention+linear_attention qwen4_text+indexed_attention
        qwen4_text+indexed_attention+linear_attention recurrent_gemma+linear_attention reformer
        rembert roberta roberta-prelayernorm roformer rwkv trocr xlm xlm-roberta xlm-roberta-xl
        xlnet xlstm xmod zamba+hybrid+linear_attention zaya+hybrid
    """,
    ("positions", "bounds"): """
        afmoe apertus apertus1p5_text arcee aria aria_text axk1 aya_vision bailing_hybrid beam bert
        bert+not_is_decoder bert-generation bert-generation+not_is_decoder biogpt bitnet chameleon
        codegen cohere cohere2 cohere2_moe cohere2_vision cohere_compass cohere_compass_text
        cosmos3_omni ctrl cwm dbrx deepseek_ocr2 deepseek_ocr2_text deepseek_v2 deepseek_v3
        deepseek_vl deepseek_vl_hybrid diffllama dory dots1 electra electra+not_is_decoder emu3
        emu3_text_model ergo ernie ernie+not_is_decoder ernie4_5 ernie4_5_moe exaone4 exaone4_5
        exaone_moe flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text
        gemma3_text+use_bidirectional_attention gemma3n_text gemma4 gemma4_text gemma4_unified_text
        glm glm4 glm4_moe glm4_moe_lite got_ocr2 gpt2 gpt_bigcode gpt_neox gpt_neox+not_is_decoder
        gpt_oss gptj granite granite4_vision granite4_vision_text granite_docling
        granite_docling_text granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared
        helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax hyperclovax_vision_v2
        idefics2 idefics3 internvl jais2 janus jetmoe kimi_k25 kimi_linear kolibri1 laguna lara_mini
        lfm2 lfm2_moe lfm2_vl lfm3 lfm3_vl lighton_ocr llama llava llava_next llava_next_video
        llava_onevision llava_onevision1_5 longcat_flash mellum mimo_v2_flash minicpm3 minicpm5_moe
        minicpm_ocr minicpmv4_6 minicpmv4_7 minimax minimax_m2 ministral ministral3 mistral mistral3
        mistral4 mixtral modernbert-decoder molmo2 molmo2_text molmo3 molmo3_text moshi
        moss_transcribe_diarize muse_glimmer muse_glimmer_text muse_spark muse_spark_text nanochat
        olmo olmo2 olmo3 olmoe opt ovis2 ovis2_5 paligemma persimmon phi phi3 phi4_multimodal phimoe
        qianfan_ocr qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text
        qwen3_moe qwen3_next qwen3_omni_moe_text qwen3_omni_moe_thinker qwen3_vl qwen3_vl_moe
        qwen3_vl_moe_text qwen3_vl_text roc_bert roc_bert+not_is_decoder seed_oss smollm3 smolvlm
        solar_open starcoder2 unlimited_ocr unlimited_ocr+reference_sliding_attention
        unlimited_ocr_text unlimited_ocr_text+reference_sliding_attention vaultgemma video_llama_3
        video_llava vipllava whisper youtu
    """,
    ("positions", "bounds one_row"): """
        falcon nemotron stablelm
    """,
    ("positions", "leaks"): """
        gpt_neo
    """,
    ("positions", "untried"): """
        gemma4_unified git gpt_neox_japanese gpt_neox_japanese+not_is_decoder llama4 llama4_text
        minimax_m3_vl minimax_m3_vl_text mllama mllama_text_model step3p5 step3p7 xglm
    """,
    ("recurrent", "recurrent"): """
        bamba+linear_attention falcon_h1+hybrid granitemoehybrid+linear_attention
        lara_mini+linear_attention lfm2+conv lfm2_moe+conv lfm2_vl+conv lfm3+conv lfm3_vl+conv
        minicpm_ocr+linear_attention minicpmv4_6+linear_attention minicpmv4_7+linear_attention
        nemotron_h+linear_attention nemotron_h_omni+linear_attention olmo_hybrid+linear_attention
        qwen3_5+linear_attention qwen3_5_moe+linear_attention qwen3_5_moe_text+linear_attention
        qwen3_5_text+linear_attention qwen3_next+linear_attention zamba2+hybrid+linear_attention
    """,
    ("recurrent", "untried"): """
        mamba2+linear_attention
    """,
}
