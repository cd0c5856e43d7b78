_target_: ${suggested:pretrained_tokenizer,runner.data.encoders.subwords.Pretrained}
name: ${oc.select:model.name,null}
revision: ${oc.select:model.revision,null}
