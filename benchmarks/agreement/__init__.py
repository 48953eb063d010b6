"""Do our small tasks order layers as other people's large models did?"""
