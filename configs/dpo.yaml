# Online DPO: XPO without the exploration bonus.
extends: xpo

objective:
  loss: DPO
