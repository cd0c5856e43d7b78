_target_: ${suggested:pretrained_tokenizer,runner.data.tokenizers.subwords.Pretrained}
name: ${oc.select:model.name,null}  # A hub id or a folder. For `spacy`, it is the language.
revision: ${oc.select:model.revision,null}  # The hub commit.
